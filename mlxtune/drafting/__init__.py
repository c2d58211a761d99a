"""`mlxtune init`: write a config that suits a model, a data set and this machine."""
