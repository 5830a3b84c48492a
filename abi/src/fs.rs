//! Files: open flags, modes, attributes and directory entries.
