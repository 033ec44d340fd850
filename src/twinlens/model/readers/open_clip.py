"""open_clip's checkpoints. Only open_clip can build their towers, so a cold cache needs the `torch` extra."""

from twinlens.model.libraries import load_library

_library = load_library("open_clip")
read_spec, read_tokenizer, read_graph = _library.read_spec, _library.read_tokenizer, _library.read_graph
