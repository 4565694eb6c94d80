"""A server that echoes a chat's last message, a word for a token, for the tests of the load client.

A model's name chooses a fault: "refusing", "cut" (off in mid-stream) or "dying".
"""

import argparse
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "echo"}], "variables": list(os.environ)})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body["model"] == "dying":
            print("out of memory", flush=True)
            os._exit(3)
        if body["model"] == "refusing":
            return self.answer(429, {"error": "the queue is full"})
        prompt = body["messages"][-1]["content"].split()
        words = [f" {word}" for word in prompt[: body["max_tokens"]]]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(words)}
        if not body.get("stream"):
            message = {"content": "".join(words)}
            return self.answer(200, {"choices": [{"message": message}], "usage": usage})
        self.send_response(200)
        self.end_headers()
        for word in words:
            self.event(json.dumps({"choices": [{"delta": {"content": word}}]}))
        if body["model"] != "cut":
            self.event(json.dumps({"choices": [], "usage": usage}))
            self.event("[DONE]")

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def event(self, data):
        self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()
