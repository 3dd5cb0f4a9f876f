"""The start of a program that speaks on the broker's socket in the engine's place."""

TAKEOVER = """
import json, os, time
os.set_blocking(3, True)
def raw(data):
    while data:
        data = data[os.write(3, data):]
def frame(body):
    raw(b'Content-Length: %d\\r\\n\\r\\n%b' % (len(body), body))
def send(**message):
    frame(json.dumps(message).encode())
def call(id, **params):
    send(id=id, method='call_tool', params={'tool': 't', 'args': {}, **params})
def deliver(id, **params):
    send(id=id, method='deliver', params=params)
def read(offset):
    send(id=offset, method='read', params={'blob': 5, 'offset': offset, 'length': 1})
def finish(value=None):
    send(id=0, result={'value': value})
def receive():
    header = body = b''
    while not header.endswith(b'\\r\\n\\r\\n'):
        header += os.read(3, 1)
    while left := int(header.split()[1]) - len(body):
        body += os.read(3, left)
    return json.loads(body)
"""
