# From the repository's root:  docker build -f docker/Dockerfile -t h5feed .

FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv --without-pip /opt/h5feed \
    && pip --python /opt/h5feed/bin/python install --no-cache-dir '/src[images,remote]'

FROM python:3.11-slim
# A new named volume takes over the owner and mode of the socket's or the cache's folder.
RUN groupadd --gid 10001 h5feed \
    && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin h5feed \
    && install -d -o 10001 -g 10001 -m 750 /run/h5feed /var/cache/h5feed
COPY --from=build /opt/h5feed /opt/h5feed
ENV PATH=/opt/h5feed/bin:$PATH \
    H5FEED_ADDRESS=ipc:///run/h5feed/feed.sock \
    H5FEED_CACHE_DIR=/var/cache/h5feed
VOLUME /var/cache/h5feed
USER 10001:10001
EXPOSE 9555
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9555/readyz')"]
# PID 1 loses a SIGTERM that comes before it has a handler. A blocked one waits until h5feed has.
ENTRYPOINT ["env", "--block-signal=TERM", "h5feed", "serve", "--listen", "ipc:///run/h5feed/feed.sock", "--socket-mode", "660", "--metrics", "0.0.0.0:9555"]
CMD ["/data/feed.toml"]
