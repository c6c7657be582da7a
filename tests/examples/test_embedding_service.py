"""The service on a real uvicorn, on the loopback interface."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import numpy as np
import pytest

from benchmarks import corpus

pytestmark = pytest.mark.models

LONG = "word " * 400


@asynccontextmanager
async def serving(models_folder, **options):
    """Gives a function that posts a query, and returns the status and the answer."""
    import uvicorn
    from huggingface_hub import hf_hub_download

    from examples.embedding_service import REPOSITORY, create_app

    tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json")
    app = create_app(corpus.get("minilm_l6", models_folder), tokenizer, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))

    async def post(text, deadline=600):
        body = json.dumps({"text": text, "deadline": deadline})
        headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(f"POST /embed HTTP/1.0\r\n{headers}\r\n\r\n{body}".encode())
        head, _, answer = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        await writer.wait_closed()
        return int(head.split()[1]), json.loads(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield post
        finally:
            server.should_exit = True
            await task


def test_texts_get_the_same_embeddings_together_as_alone(models_folder):
    texts = ["A cat sits on the mat.", "A kitten lies on the rug.", "Interest rates rose again.", "", LONG]

    async def main():
        async with serving(models_folder) as post:
            return [await post(text) for text in texts], await asyncio.gather(*map(post, texts))

    alone, together = (np.array([answer["embedding"] for _, answer in side]) for side in asyncio.run(main()))
    np.testing.assert_allclose(together, alone, atol=1e-5)
    cat, kitten, rates, *_ = together
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
    assert cat @ cat == pytest.approx(1)


def test_late_and_surplus_requests_are_turned_away_and_the_service_goes_on(models_folder):
    async def main():
        async with serving(models_folder, max_size=1, max_waiting=1) as post:
            assert (await post(LONG, deadline=1e-6))[0] == 504
            assert (await post(LONG, deadline=-1))[0] == 422
            flood = await asyncio.gather(*(post(LONG) for _ in range(200)))
            assert {status for status, _ in flood} == {200, 503}
            assert (await post("Still there?"))[0] == 200

    asyncio.run(main())
