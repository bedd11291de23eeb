"""Layer norm and RMS norm, optionally with statistics or a residual addition."""
