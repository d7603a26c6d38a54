"""The CPU back end, filed by operator: each file holds its ops' argument record, kernel and lowering."""
