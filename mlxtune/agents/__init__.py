"""Episodes: conversations in which a model calls tools, or acts on an environment."""
