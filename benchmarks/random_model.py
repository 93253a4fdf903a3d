"""A model's folder without weights, for `--random-weights` on a machine that can download nothing."""

import tokenizers
import transformers

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
# Speed depends on the shape, and not on the weights.
LLAMA_3_1_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 1024,
    "max_position_embeddings": 8192,
}


def make_tokenizer(size):
    """Return a token for each byte, and made-up words for the rest, so that every id streams as some text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [f"Ġ{number}" for number in range(10, 10 + size - len(alphabet) - 1)]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *words, "<end>"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def write(folder, shape):
    """Write the configuration and the tokenizer of a Llama of this shape."""
    tokenizer = make_tokenizer(shape["vocab_size"])
    transformers.LlamaConfig(**shape, eos_token_id=tokenizer.eos_token_id, bos_token_id=None).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
