"""Loading a model, putting adapters on it, and storing them."""
