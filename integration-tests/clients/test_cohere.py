"""Both versions of Cohere's client rerank with the model `ranks`."""

import os

import cohere
import pytest

DOCUMENTS = ["A cat.", "The tide came in.", "Five boats rose with it."]
ASKED = {"model": "ranks", "query": "When is the tide?"}


def test_both_versions_give_the_same_order():
    first = cohere.Client("unused", base_url=os.environ["URL"])
    second = cohere.ClientV2("unused", base_url=os.environ["URL"])
    titled = [{"title": text, "year": "1999"} for text in DOCUMENTS]
    plain = first.rerank(**ASKED, documents=DOCUMENTS, return_documents=True).results
    assert [result.document.text for result in plain] == [DOCUMENTS[result.index] for result in plain]
    scores = [(result.index, result.relevance_score) for result in plain]
    assert len(scores) == 3
    for reply in [
        first.rerank(**ASKED, documents=titled, rank_fields=["title"], top_n=2),
        second.rerank(**ASKED, documents=DOCUMENTS, top_n=2, max_tokens_per_doc=4096),
    ]:
        assert [(result.index, result.relevance_score) for result in reply.results] == scores[:2]


def test_an_overlong_document_is_a_bad_request():
    client = cohere.ClientV2("unused", base_url=os.environ["URL"])
    with pytest.raises(cohere.BadRequestError, match=r"documents\[1\]"):
        client.rerank(**ASKED, documents=["A cat.", "The tide came in. " * 100])
