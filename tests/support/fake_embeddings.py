"""A stand-in embedder for tests: fast, deterministic, and blind to anything but shared words."""

import re
import zlib

from langchain_core.embeddings import Embeddings


class WordEmbeddings(Embeddings):
    """A hashed bag of words. `calls` counts the texts that it has embedded."""

    def __init__(self, size=256):
        self.size = size
        self.calls = 0

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        self.calls += 1
        vector = [0.0] * self.size
        for word in re.findall(r"\w+", text.lower()):
            vector[zlib.crc32(word.encode()) % self.size] += 1.0
        return vector
