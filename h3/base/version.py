"""The pack's version, as in pyproject.toml. A wheel lacks that file, and a clone has no installed metadata."""

VERSION = "0.1.0"
