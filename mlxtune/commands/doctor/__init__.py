"""`mlxtune doctor`: check on this very device what the tests could only check elsewhere."""
