"""The GGUF export for llama.cpp, with its Modelfile for Ollama.

`writing.py` runs the export. `file.py` writes the file, from the model's `architecture.py` (with `variants.py` and
`rope.py`) and `vocabulary.py`. `modelfile.py` and `go_template.py` write the Modelfile, and `llama_cpp.py` runs
llama.cpp's own programs.
"""
