"""Programs that speak to the tool themselves, so that no library tidies their requests."""

import json

KEY = "sk-live-8f3a91c7d2e4"
ASK = """\
def ask(request):
    try:
        return call_tool("toolcell.http", {"method": "GET"} | request)
    except ToolError as error:
        return {"error": error.type, "message": str(error)}
"""


def send_all(box, http, *requests):
    """Each is a URL or the tool's arguments. Return a response or an error for each."""
    requests = [{"url": it} if isinstance(it, str) else it for it in requests]
    result = box.run(f"{ASK}list(map(ask, requests))", inputs={"requests": requests}, http=http)
    assert result.ok, result.text()
    assert KEY not in json.dumps([result.value, repr(result.calls), result.text()])
    return result.value


def send(box, http, url, **members):
    return send_all(box, http, {"url": url, **members})[0]
