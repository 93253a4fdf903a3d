"""Short open questions."""

from collections.abc import Iterator

from evalkit.plugin import BadRowError, Context, Dataset, HubFile, Row

_HC3 = HubFile("open_qa.jsonl", huggingface="Hello-SimpleAI/HC3-Chinese", modelscope="AI-ModelScope/HC3-Chinese")


def _question(row: Row) -> str:
    if row.stray:
        raise BadRowError("it is not JSON, as the file's other rows are")
    question = row.prompt()
    if not (isinstance(question, str) and question.strip()):
        raise BadRowError('it has no text for "question"')
    return question


class OpenQA(Dataset):
    """The questions in --dataset-path, or else the Chinese ones of HC3, which it downloads."""

    def load(self, context: Context) -> Iterator[str]:
        return context.read(context.dataset_path(_HC3), _question, column="question")
