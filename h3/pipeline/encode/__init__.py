"""The first stage of a render: encoding the prompt and the media."""
