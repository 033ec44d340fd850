"""The HTTP front. Each route builds a wire request and hands it to the service."""

from twinlens.gateway.http.app import create_app

__all__ = ["create_app"]
