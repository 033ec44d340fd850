"""The HTTP front."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from twinlens.auth import check_key
from twinlens.errors import ServiceError
from twinlens.gateway.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="twinlens", docs_url=None, redoc_url=None)

    @app.exception_handler(ServiceError)
    async def refuse(_: Request, error: ServiceError) -> Response:
        return JSONResponse({"error": {"message": error.message, "code": error.code}}, error.status.http)

    @app.get("/livez")
    async def livez() -> Response:
        return PlainTextResponse("ok")

    @app.get("/readyz")
    async def readyz() -> Response:
        problem = service.problem
        return PlainTextResponse(problem or "ok", 503 if problem else 200)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        check_key(service.settings.key, request.headers.get("authorization"))
        return Response(await service.metrics_page(), media_type=CONTENT_TYPE_LATEST)

    return app
