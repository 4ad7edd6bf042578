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
# With `tls` the port speaks only HTTPS. The certificate does not name 127.0.0.1, and no key is sent.
HEALTHCHECK --interval=15s --timeout=5s --start-period=10s \
    CMD for scheme in http https; do python -c "import ssl, urllib.request as u; u.build_opener(u.ProxyHandler({}), u.HTTPSHandler(context=ssl._create_unverified_context())).open('$scheme://127.0.0.1:8080/healthz')" && exit 0; done; exit 1
ENTRYPOINT ["callgate"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
