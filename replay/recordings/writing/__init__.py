"""From a Recorder's rows to stored files."""
