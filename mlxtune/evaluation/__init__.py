"""`mlxtune eval`: set runs beside their base model, on rows that they were not trained on."""
