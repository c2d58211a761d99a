"""Whether losses and gradients equal those of plain autodiff and of PEFT."""
