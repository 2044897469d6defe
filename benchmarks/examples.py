"""The examples that the benchmarks train."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import language_model as language_model
import word_vectors as word_vectors
from language_model import FIVE_BYTES as FIVE_BYTES
