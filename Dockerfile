ARG BASE=python:3.13-slim

FROM ${BASE} AS build
WORKDIR /src
COPY requirements requirements
RUN python3 -m venv /opt/build \
 && /opt/build/bin/pip install --no-cache-dir --require-hashes -r requirements/build.txt \
 && python3 -m venv --without-pip /opt/egress-broker \
 && /opt/build/bin/pip --python /opt/egress-broker/bin/python \
      install --no-cache-dir --require-hashes -r requirements/runtime.txt
COPY . .
RUN /opt/build/bin/hatchling build --target wheel \
 && /opt/build/bin/pip --python /opt/egress-broker/bin/python install --no-cache-dir --no-deps dist/*.whl

FROM ${BASE}
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin broker \
 && install -d -o broker -g broker -m 0700 /var/lib/egress-broker \
 && install -d -o broker -g broker /export
COPY --from=build /opt/egress-broker /opt/egress-broker
ENV PATH=/opt/egress-broker/bin:$PATH \
    XDG_STATE_HOME=/var/lib \
    EGRESS_BROKER_LISTEN=0.0.0.0:3128 \
    EGRESS_BROKER_ADMIN=127.0.0.1:9090
USER 10001
EXPOSE 3128
HEALTHCHECK --interval=10s --timeout=7s --start-period=5s \
  CMD ["python3", "-I", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9090); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["egress-broker"]
CMD ["serve", "--policy", "/etc/egress-broker/policy.yaml", "--export-dir", "/export"]
