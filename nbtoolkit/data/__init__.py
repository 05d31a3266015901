"""Reading training data, and turning it into the tokens that are trained on. Imports neither torch nor transformers.

`readers/` turns a source's bytes into records, and `layouts/` turns records into rows, which a `Data` holds. `chat/`
turns rows into tokens and back. `report.py` and `preview.py` show the result before any weights load,
and `auditing/` looks for faults in the rows.
"""

from nbtoolkit.data.chat.chat_format import ChatFormat
from nbtoolkit.data.chat.image_tokens import RowInputs
from nbtoolkit.data.chat.pairs import Pairs
from nbtoolkit.data.chat.prompts import Prompts
from nbtoolkit.data.chat.row_kinds import RowKinds
from nbtoolkit.data.chat.tokenized import Row, Tokenized, tokenize
from nbtoolkit.data.chat.tokenizer import has_fallback_template, load_tokenizer
from nbtoolkit.data.loading import load_data
from nbtoolkit.data.rows import Data, count_overlap

Examples = Tokenized | Pairs | Prompts
"""What SFT, DPO and GRPO train on. Each has a length in tokens and a Row for every example, and a fingerprint."""

__all__ = [
    "ChatFormat",
    "Data",
    "Examples",
    "Pairs",
    "Prompts",
    "Row",
    "RowInputs",
    "RowKinds",
    "Tokenized",
    "count_overlap",
    "has_fallback_template",
    "load_data",
    "load_tokenizer",
    "tokenize",
]
