"""Keeps the catalogues in `locales/` in step with the messages in the source. Run it with `make messages`."""
