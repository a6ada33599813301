"""Making a clip again from its file: what each pass records, and how that record is followed."""
