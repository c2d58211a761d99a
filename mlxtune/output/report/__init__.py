"""`mlxtune report`: a run's metrics as one page. It needs neither MLX nor the model."""
