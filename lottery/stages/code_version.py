"""The version of the code that computes a stage, so that new code never reuses old results."""

import hashlib
import tokenize
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]

_SOURCE_PATTERNS = (
    "chain.py",
    "screening.py",
    "updating.py",
    "int8/**/*.py",
    "layer_graph/**/*.py",
    "metrics/*.py",
    "models/**/*.py",
    "pruning/**/*.py",
    "stages/**/*.py",
    "training/**/*.py",
)
"""Images and starting weights are in a stage's key by content, so their loaders are not listed."""

_LAYOUT_TOKENS = {tokenize.NEWLINE: "<newline>", tokenize.INDENT: "<in>", tokenize.DEDENT: "<out>"}


@cache
def get_code_version() -> str:
    return hash_training_code(PACKAGE_DIRECTORY)


def hash_training_code(package_directory: Path) -> str:
    """Hash the modules that training depends on, without their comments and docstrings."""
    digest = hashlib.sha256()
    for pattern in _SOURCE_PATTERNS:
        for path in sorted(package_directory.glob(pattern)):
            digest.update("\0".join([path.name, *_read_code_tokens(path), ""]).encode())
    return digest.hexdigest()


def _read_code_tokens(path: Path) -> list[str]:
    """Return the tokens of `path`, except comments and statements that are only a string."""
    tokens: list[str] = []
    statement_start, previous_type = 0, tokenize.NEWLINE
    with path.open(encoding="utf-8") as file:  # Tokenizing is cheaper than parsing or compiling.
        for token_type, text, *_ in tokenize.generate_tokens(file.readline):
            if token_type in (tokenize.COMMENT, tokenize.NL):
                continue
            if token_type not in _LAYOUT_TOKENS:
                tokens.append(text)
            else:
                if previous_type == tokenize.STRING and len(tokens) == statement_start + 1:
                    tokens.pop()
                else:
                    tokens.append(_LAYOUT_TOKENS[token_type])
                statement_start = len(tokens)
            previous_type = token_type
    return tokens
