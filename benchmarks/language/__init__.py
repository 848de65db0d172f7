"""Decoding and prefill on the cpu device, beside llama.cpp."""
