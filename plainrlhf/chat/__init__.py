"""Text and chats in, token ids out, with any chat template.

A `Tokenizer` renders a `Row` as the model would see it at inference, and marks the answers. It learns what a template
does by trying it on small chats. `Turns` does the same for an episode, a turn at a time. `readable` and `as_answer` go
the other way, from a sampled response to its text. `values` reads a field of a user's row as text, a chat or a number.
"""

from plainrlhf.chat._loading import base_model
from plainrlhf.chat._loading import load as load_tokenizer
from plainrlhf.chat._responses import as_answer, readable
from plainrlhf.chat._row import Row, Unusable
from plainrlhf.chat._tokenizer import Tokenizer
from plainrlhf.chat._turns import Turns
