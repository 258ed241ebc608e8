"""What a run reads, and how it becomes rows."""

from typing import Literal

from lmc.config.section import Section, option, setting

Dataset = Literal["wt103", "wt2", "ptb", "lm1b", "enwik8", "text8", "text"]
MAX_LENGTH = 2**24


class DataConfig(Section):
    dataset: Dataset = option("wt103", "The kind of data")
    path: str = setting("", "A folder with train.*, valid.* and test.*, or one file, whose last tenth validates")
    tokenizer: str | None = option(None, "char, byte, or a Hugging Face name or folder; default that of the data or base")
    batch_size: int = option(96, "Rows in one step, over all devices", gt=0, le=2**20)
    length: int = option(256, "Targets in a training row", gt=0, le=MAX_LENGTH)
    context: int = option(0, "Unscored tokens before a window's targets", ge=0, le=MAX_LENGTH)
    shuffle: bool | None = option(None, "Shuffle the rows; default off for the ordered corpora and on otherwise")
    eval_length: int | None = setting(None, "Targets in an evaluation row; default data.length", gt=0, le=MAX_LENGTH)
    eval_batch_size: int | None = setting(None, "Rows in an evaluation batch; default one microbatch", gt=0, le=2**20)
    cache_dir: str | None = setting(None, "Folder for tokenised text; default lmc/tokens in the user's cache")

    @property
    def row_length(self) -> int:
        return self.context + self.length

    @property
    def eval_row_length(self) -> int:
        return self.context + (self.eval_length or self.length)
