"""A loopback server that answers as vLLM's completions API does, with a checkpoint's own log-probabilities."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Server:
    def __init__(self, folder, max_model_len=64, key=None):
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        self.cards = [{"id": "served", "object": "model", "root": str(folder), "max_model_len": max_model_len}]
        self.key, self.delay, self.sends_logits = key, 0, False
        self.failures = []  # a status for each of the next requests; 0 cuts the connection
        self.edit = lambda choice: None  # changes a reply before it is sent
        self.requests, self.replies, self.in_flight, self.max_in_flight = [], [], 0, 0
        self._lock = threading.Lock()

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"owner": self}))
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, authorization, body):
        if self.key and authorization != f"Bearer {self.key}":
            return 401, _error(f"Unauthorized: {authorization}", 401)
        if path == "/v1/models":
            return 200, {"object": "list", "data": self.cards}
        if path != "/v1/completions":
            return 404, {"detail": "Not Found"}
        with self._lock:
            self.requests.append(body)
            if self.failures:
                status = self.failures.pop(0)
                return status, _error("The engine is busy.", status)
            self.in_flight += 1
            self.max_in_flight = max(self.max_in_flight, self.in_flight)
        time.sleep(self.delay)
        with self._lock:
            self.in_flight -= 1
            if len(body["prompt"]) + body["max_tokens"] > self.cards[0]["max_model_len"]:
                return 400, _error("This model's maximum context length is exceeded.", 400)
            self.replies.append(self._completion(body))
            return 200, self.replies[-1]

    @torch.no_grad()
    def _completion(self, body):
        ids = body["prompt"]
        logits = self.model(torch.tensor([ids])).logits[0].float()
        values = logits if self.sends_logits else logits.log_softmax(1)

        def entry(row, token):
            rank = 1 if token == row.argmax() else int((row >= row[token]).sum())
            return {"logprob": row[token].item(), "rank": rank, "decoded_token": self.tokenizer.decode([token])}

        positions = [
            {str(one): entry(row, one) for one in (token, int(row.argmax()))}
            for row, token in zip(values, ids[1:], strict=False)
        ]
        choice = {"index": 0, "text": "a", "finish_reason": "length", "prompt_logprobs": [None, *positions]}
        choice |= {"prompt_token_ids": list(ids), "token_ids": [0]}
        self.edit(choice)
        usage = {"prompt_tokens": len(ids), "total_tokens": len(ids) + 1, "completion_tokens": 1}
        return {
            "id": "cmpl-0",
            "object": "text_completion",
            "model": body["model"],
            "choices": [choice],
            "usage": usage,
        }


def _error(message, code):
    return {"error": {"message": message, "type": "Error", "param": None, "code": code}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, reply = self.owner.answer(self.path, self.headers.get("Authorization"), body)
        if status:
            content = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Location", self.owner.url + "/elsewhere")
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass
