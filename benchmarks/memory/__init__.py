"""How much memory training takes on this machine, and how well the plan predicts it."""
