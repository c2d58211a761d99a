"""From a record, in any form, to tokens and the weight of each."""
