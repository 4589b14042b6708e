"""A web service that reads handwritten digits. It needs `pip install tornado`.

python examples/service.py 8000
curl localhost:8000/health
curl localhost:8000/predict --data "$(python -c 'print([[[[0.5] * 8] * 8]])')"
"""

import asyncio
import json
import sys
from pathlib import Path

from tornado import httpserver, netutil, web

import hal

MODEL = Path(__file__).with_name("digits.onnx")
SECONDS_ALLOWED = 5


class Health(web.RequestHandler):
    def get(self):
        self.write({"status": "ok"})


class Predict(web.RequestHandler):
    async def post(self):
        try:
            images = json.loads(self.request.body)
            async with asyncio.timeout(SECONDS_ALLOWED):  # The wait in the queue counts too.
                outputs = await self.settings["session"].run_async(images)
        except (ValueError, hal.InputError) as error:
            self.set_status(400)
            self.write({"error": str(error)})
        except TimeoutError:
            self.set_status(503)
            self.write({"error": "too busy"})
        else:
            self.write({"digits": outputs["logits"].argmax(axis=1).tolist()})


async def serve(session, port):
    app = web.Application([("/health", Health), ("/predict", Predict)], session=session)
    sockets = netutil.bind_sockets(port, "127.0.0.1")
    httpserver.HTTPServer(app, max_body_size=2**20).add_sockets(sockets)
    print(f"http://127.0.0.1:{sockets[0].getsockname()[1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    # Requests that arrive while a batch runs are joined into the next one.
    with hal.load(MODEL, context=hal.Context(max_batch=16)) as session:
        asyncio.run(serve(session, int(sys.argv[1]) if sys.argv[1:] else 8000))
