FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/prostate-cad \
    && /opt/prostate-cad/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/prostate-cad /opt/prostate-cad
RUN useradd --uid 10001 --create-home prostate-cad \
    && install --directory --owner prostate-cad --mode 700 /data
ENV PATH=/opt/prostate-cad/bin:$PATH \
    PROSTATE_CAD_DATA_DIR=/data \
    PROSTATE_CAD_HOST=0.0.0.0
USER 10001
WORKDIR /home/prostate-cad
VOLUME /data
EXPOSE 8000 11112
# Certificate verification is disabled because the certificate is for the public host, not loopback.
HEALTHCHECK --start-period=60s CMD python -c "import httpx; httpx.get('http${PROSTATE_CAD_TLS_CERT:+s}://127.0.0.1:${PROSTATE_CAD_HTTP_PORT:-8000}/healthz', verify=False, trust_env=False).raise_for_status()"
ENTRYPOINT ["prostate-cad"]
CMD ["serve"]
