"""`baton profile`: times a model's steps on this device, with random weights."""
