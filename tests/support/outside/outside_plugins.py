"""A stranger's plugins."""

import json

from evalkit.plugin import Api, Dataset, Parser, Request, option, register


@register("counting")
class Counting(Dataset):
    """Asks to count."""

    up_to: int = option(2, "The last number.", minimum=1)

    def load(self, context):
        print("a plugin may print")
        for number in range(1, self.up_to + 1):
            yield f"Count to {number}"


class LinesParser(Parser):
    def event(self, data, name):
        line = json.loads(data)
        self.reply.text(line["response"])
        if line["done"]:
            self.reply.usage(completion=line["eval_count"])
            self.reply.extra(load=line["load"])
            self.reply.end()


@register("lines")
class Lines(Api):
    mood: str = "calm"
    passcode: str = option("", secret=True)

    def request(self, turn, target):
        body = {"prompt": turn.prompt, "mood": self.mood, "passcode": self.passcode}
        return Request("/api/generate", json.dumps(body).encode(), framing="ndjson")

    def parser(self, reply):
        return LinesParser(reply)
