"""Load and call what users write: rewards, metrics, tools and environments."""
