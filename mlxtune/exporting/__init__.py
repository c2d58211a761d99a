"""`mlxtune export`: write a trained adapter in the form that another tool needs."""
