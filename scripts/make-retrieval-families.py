#!/usr/bin/env python3
"""Make a tiny checkpoint and GGUF of each reranker and newer embedder, and record what they compute.

Needs what make-families.py needs, and sentence-transformers and protobuf.
"""

import importlib
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

base = importlib.import_module("make-families")

QUERY = "When does the tide come in?"
DOCUMENTS = [*base.TEXTS, "ﬁve  boats"]
# From Qwen3-Reranker's model card.
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass
class Family:
    model_type: str
    # The end of the name of its class: a bare model embeds, and the others rerank.
    head: str
    settings: dict[str, Any]
    # As in make-families.py.
    breaks: list[dict[str, Any] | str]
    has_gguf: bool = True


EMBEDS, CLASSIFIES, JUDGES = "", "ForSequenceClassification", "ForCausalLM"
MODERNBERT = {"num_hidden_layers": 4, "local_attention": 22, "cls_token_id": 0, "sep_token_id": 2}
QWEN3 = {"head_dim": 20, "num_key_value_heads": 1, "vocab_size": 386}
FAMILIES = {
    "modernbert": Family("modernbert", EMBEDS, MODERNBERT, [{"local_attention": 24}, {"rope_parameters": base.PLAIN["rope_parameters"]}]),
    "nomic-bert": Family("nomic_bert", EMBEDS, {}, ["token_type", base.PLAIN]),
    "embedding-gemma": Family(
        "gemma3_text", EMBEDS,
        {"num_hidden_layers": 7, "num_key_value_heads": 1, "head_dim": 20, "query_pre_attn_scalar": 20, "use_bidirectional_attention": True},
        [{"sliding_window": 24}],
    ),
    "bert-reranker": Family("bert", CLASSIFIES, {}, ["token_type", "pooler.dense.bias"]),
    "xlm-roberta-reranker": Family("xlm-roberta", CLASSIFIES, {"max_position_embeddings": 514, "type_vocab_size": 1}, ["classifier.dense.bias"]),
    "modernbert-reranker": Family("modernbert", CLASSIFIES, {**MODERNBERT, "classifier_pooling": "mean"}, [{"classifier_pooling": "cls"}]),
    "qwen3-reranker": Family("qwen3", JUDGES, {**QWEN3, "tie_word_embeddings": True}, ["q_norm"]),
    "qwen3-classifier": Family("qwen3", CLASSIFIES, QWEN3, ["q_norm"], has_gguf=False),
}  # fmt: skip
# nomic-embed was published with code of its own, whose keys llama.cpp's converter reads.
NOMIC_KEYS = {
    "n_embd": "hidden_size", "n_inner": "intermediate_size", "n_head": "num_attention_heads", "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
}  # fmt: skip
NOMIC_SETTINGS = {
    "n_positions": 8192, "max_trained_positions": 2048, "activation_function": "swiglu", "causal": False, "prenorm": False,
    "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None,
}  # fmt: skip


def change_json(path: Path, changes: dict[str, Any]) -> None:
    base.write_json(path, json.loads(path.read_text()) | changes)


def write_unigram(folder: Path) -> None:
    """With a small map of characters, since the usual one takes 240 kB."""
    (folder / "rules.tsv").write_text("FB01\t66 69\n")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([QUERY, *DOCUMENTS]), model_writer=model, vocab_size=60, hard_vocab_limit=False,
        normalization_rule_tsv=str(folder / "rules.tsv"), minloglevel=2,
    )  # fmt: skip
    (folder / "rules.tsv").unlink()
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    transformers.XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)


def write_tokenizer(folder: Path, family: Family) -> None:
    if family.model_type == "xlm-roberta":
        write_unigram(folder)
    elif family.model_type == "qwen3":
        base.write_tokenizer(folder, base.Family("qwen3", {}, []))
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"] |= {"yes": 384, "no": 385}
        base.write_json(folder / "tokenizer.json", tokenizer)
    else:
        like = "bert" if family.model_type in ("bert", "nomic_bert") else "roberta"
        base.write_tokenizer(folder, base.Family(like, {}, [], "mean_tokens"))
    if family.model_type == "modernbert":
        start, end = (
            {"SpecialToken": {"id": name, "type_id": 0}} for name in ("<|endoftext|>", "<|im_end|>")
        )
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        tokens = {name: {"id": name, "ids": [id_], "tokens": [name]} for name, id_ in [("<|endoftext|>", 0), ("<|im_end|>", 2)]}  # fmt: skip
        framing = {
            "single": [start, first, end],
            "pair": [start, first, end, second, end],
            "special_tokens": tokens,
        }
        change_json(folder / "tokenizer.json", {"post_processor": {"type": "TemplateProcessing", **framing}})


def embeddings(folder: Path, family: Family) -> dict[str, Any]:
    width = base.SIZES["hidden_size"]
    steps = {"1_Pooling": modules.Pooling(width, "mean")}
    if family.model_type == "gemma3_text":
        for name, sizes in {"2_Dense": (width, 50), "3_Dense": (50, width)}.items():
            steps[name] = modules.Dense(*sizes, bias=False, activation_function=torch.nn.Identity())
    listed = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for name, step in steps.items():
        (folder / name).mkdir()
        step.save(str(folder / name))
        listed.append({"name": name[0], "path": name, "type": f"sentence_transformers.models.{name[2:]}"})
    base.write_json(folder / "modules.json", listed)
    base.write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True})  # fmt: skip
    model = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
    model.tokenizer.pad_token = model.tokenizer.convert_ids_to_tokens(0)
    vectors = model.encode(base.TEXTS, batch_size=1, normalize_embeddings=True).tolist()
    return {
        "texts": base.TEXTS,
        "counts": [len(model.tokenizer.encode(text)) for text in base.TEXTS],
        "vectors": [[round(value, 5) for value in vector] for vector in vectors],
    }


def scores(folder: Path, family: Family) -> dict[str, Any]:
    model = getattr(transformers, f"AutoModel{family.head}").from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = []
    for document in DOCUMENTS:
        texts = [JUDGE.format(QUERY, document)] if family.model_type == "qwen3" else [QUERY, document]
        logits = model(**tokenizer(*texts, return_tensors="pt")).logits[0]
        if family.head == JUDGES:
            found.append(logits[-1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0])
        else:
            found.append(logits[0].sigmoid())
    return {"query": QUERY, "documents": DOCUMENTS, "scores": [round(float(score), 5) for score in found]}


def write_gguf(folder: Path, family: Family, out: Path) -> None:
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    kind = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    converter = kind(folder, gguf.LlamaFileType.MOSTLY_F16, out, sentence_transformers_dense_modules=True)
    converter = getattr(converter, "impl", converter)
    # It knows only published tokenizers, and expects each family's own.
    converter.get_vocab_base_pre = lambda _: "smollm"
    if family.model_type == "gemma3_text":
        converter.set_vocab = converter._set_vocab_gpt2
    converter.write()


def make(name: str, family: Family, folder: Path) -> None:
    torch.manual_seed(2)
    labels = {"num_labels": 1} if family.head == CLASSIFIES else {}
    config = transformers.AutoConfig.for_model(family.model_type, **(base.SIZES | family.settings | labels))
    model = getattr(transformers, f"AutoModel{family.head}").from_config(config)
    base.randomise(model)
    model.to(torch.float16).save_pretrained(folder)
    write_tokenizer(folder, family)
    if family.model_type == "gemma3_text":
        # The published file has the whole window, which transformers halves as it reads it.
        change_json(folder / "config.json", {"sliding_window": 22})
    elif family.head == JUDGES:
        (folder / "README.md").write_text("# Qwen3-Reranker, with seeded random weights\n")
    expected = scores(folder, family) if family.head else embeddings(folder, family)
    if family.model_type == "nomic_bert":
        own = json.loads((folder / "config.json").read_text())
        change_json(
            folder / "config.json", NOMIC_SETTINGS | {key: own[usual] for key, usual in NOMIC_KEYS.items()}
        )
    out = base.OUT / name
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("generation_config.json", "*.model"))
    base.write_json(out / "expected.json", {**expected, "breaks": family.breaks})
    if family.has_gguf:
        write_gguf(folder, family, out / "model.gguf")


if __name__ == "__main__":
    base.make_each(base.read_arguments(__doc__), FAMILIES, make)
