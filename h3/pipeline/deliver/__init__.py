"""The last stage of a render: decoding latents, and writing the result."""
