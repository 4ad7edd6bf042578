FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/callgate && /opt/callgate/bin/pip install --no-cache-dir --constraint constraints.txt '.[otlp,postgres]'

FROM python:3.11-slim
COPY --from=build /opt/callgate /opt/callgate
RUN useradd --uid 10001 callgate && install -d -o callgate /deployment
ENV PATH=/opt/callgate/bin:$PATH
USER 10001
# Mount a deployment here. Its user must be able to write .callgate/ in it, or the folder in CALLGATE_STATE_DIR.
WORKDIR /deployment
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["callgate"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
