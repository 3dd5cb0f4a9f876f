"""`http=` in a framework that has no approvals, and that writes the model's instructions itself."""

from toolcell import Http


def without_approvals(http: Http | None, framework: str) -> Http | None:
    """Return `http`, unless a request could pause a program that nothing would resume."""
    if not isinstance(http, Http | None):
        raise TypeError(f"http must be a toolcell.Http, not {type(http).__name__}")
    if http and http.needs_approval:
        raise ValueError(
            f"{framework} has no way to ask for an approval. Give it an Http without "
            "needs_approval, which allows only the requests that need none"
        )
    return http


def about_network(http: Http | None) -> str:
    """The `repr` of an `Http` has its rules, and none of its keys."""
    if not http:
        return "The code has no network."
    return (
        "The code can import requests, httpx or urllib.request, and make the HTTP requests that "
        f"these rules allow, where a bare host means HTTPS: {http!r}. Any credentials are added "
        "for it, and it cannot read them. If a client insists on a key, give it any text."
    )
