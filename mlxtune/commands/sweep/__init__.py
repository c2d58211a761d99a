"""`mlxtune sweep`: try a grid of settings, drop the losers early, and finish the best."""
