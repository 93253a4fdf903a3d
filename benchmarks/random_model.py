"""Writes a randomly initialised model of 1.2 billion parameters, for a machine that can download nothing.

python -m benchmarks.random_model FOLDER
"""

import argparse

import tokenizers
import torch
import transformers

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
# The shape of Llama 3.2 1B. Speed depends on the shape, and not on the weights.
SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def make_tokenizer():
    """A token for each byte, and made-up words for the rest, so that every id streams as some text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [f"Ġ{number}" for number in range(10, 10 + SHAPE["vocab_size"] - len(alphabet) - 1)]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *words, "<end>"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tiny", action="store_true", help="8 million parameters, for a CPU.")
    given = parser.parse_args()
    folder, shape = given.folder, SHAPE | TINY if given.tiny else SHAPE
    tokenizer = make_tokenizer()
    config = transformers.LlamaConfig(**shape, eos_token_id=tokenizer.eos_token_id, bos_token_id=None)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
