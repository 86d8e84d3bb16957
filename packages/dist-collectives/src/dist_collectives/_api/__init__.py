"""The public functions. Most only name an operation, but `Meter` and a few others live here."""
