"""A stand-in for Lambda MicroVMs, in which a VM is a real server behind a proxy.

It takes no snapshot: each VM starts a server of its own, and calls `ready` and then `run` on it.
"""

import json
import secrets
import threading
import time

from tests.microvm.api import Api, Refusal
from tests.microvm.guest import Guest
from tests.microvm.proxy import Proxy

REGION, ACCOUNT = "eu-west-1", "123456789012"
IMAGES = f"arn:aws:lambda:{REGION}:{ACCOUNT}:microvm-image"
IMAGE = f"{IMAGES}:toolcell"
BUILD_ROLE = f"arn:aws:iam::{ACCOUNT}:role/toolcell-build"
NOT_FOUND = "ResourceNotFoundException"


class Vm:
    def __init__(self, id, request, tls):
        self.id, self.request = id, request
        self.state, self.reason = "PENDING", None
        self.tokens = {}  # To the ports that each opens, and when it expires.
        self.statuses = []  # For the proxy to answer first.
        self.guest = None
        self._lock = threading.Lock()
        self.proxy = Proxy(tls, self._admit)

    def boot(self):
        with self._lock:
            if self.state != "PENDING":
                return
            self.guest = Guest()
            body = {"microvmId": self.id, "runHookPayload": self.request["runHookPayload"]}
            assert self.guest.hook("ready") == self.guest.hook("run", json.dumps(body)) == 200
            self.state = "RUNNING"

    def suspend(self):
        with self._lock:
            assert self.guest.hook("suspend") == 200
            self.state = "SUSPENDED"

    def terminate(self, reason=None):
        with self._lock:
            guest, self.guest = self.guest, None
            self.state, self.reason = "TERMINATED", reason or self.reason
            if guest:
                with guest:
                    assert guest.hook("terminate") == 200

    def _admit(self, token, port):
        ports, expires_at = self.tokens.get(token, ([], 0))
        if {"port": port} not in ports or time.time() >= expires_at:
            return "403"
        if self.statuses:
            return self.statuses.pop(0)
        if self.state == "SUSPENDED" and self.request["idlePolicy"]["autoResumeEnabled"]:
            assert self.guest.hook("resume") == 200
            self.state = "RUNNING"
        if self.state != "RUNNING":
            return "502"
        return {8080: self.guest.app_port, 9000: self.guest.hooks_port}[port]


class LambdaMicroVMs(Api):
    def __init__(self, tls):
        super().__init__()
        self._tls = tls
        self.vms = []
        self.images = {}
        self.on_launch = lambda vm: threading.Thread(target=vm.boot).start()
        self.build_states = ["PENDING", "IN_PROGRESS", "SUCCESSFUL"]
        self.build_reasons = [None]
        self.version_reason = None

    def close(self):
        for vm in self.vms:
            vm.terminate()
            vm.proxy.close()
        super().close()

    def _vm(self, id):
        (vm,) = (vm for vm in self.vms if vm.id == id)
        return vm

    def run_microvm(self, **request):
        repeated = [vm for vm in self.vms if vm.request["clientToken"] == request["clientToken"]]
        if repeated:
            assert repeated[0].request == request
            return self.get_microvm(repeated[0].id)
        self.vms.append(vm := Vm(f"microvm-{len(self.vms) + 1}", request, self._tls))
        self.on_launch(vm)
        return self.get_microvm(vm.id)

    def get_microvm(self, microvmIdentifier):
        vm = self._vm(microvmIdentifier)
        return _present(
            microvmId=vm.id,
            state=vm.state,
            stateReason=vm.reason,
            endpoint=vm.proxy.host,
            imageArn=vm.request["imageIdentifier"],
            imageVersion="1.0",
            maximumDurationInSeconds=vm.request["maximumDurationInSeconds"],
            startedAt=0,
        )

    def create_microvm_auth_token(self, microvmIdentifier, expirationInMinutes, allowedPorts):
        assert expirationInMinutes <= 60
        if (vm := self._vm(microvmIdentifier)).state == "TERMINATED":
            raise Refusal("ConflictException")
        token = ".".join(secrets.token_urlsafe(size) for size in (60, 0, 12, 400, 16))
        vm.tokens[token] = allowedPorts, time.time() + 60 * expirationInMinutes
        return {"authToken": {"X-aws-proxy-auth": token}}

    def terminate_microvm(self, microvmIdentifier):
        self._vm(microvmIdentifier).terminate()
        return {}

    def create_microvm_image(self, name, **request):
        arn = f"{IMAGES}:{name}"
        assert arn not in self.images
        self.images[arn] = {"imageArn": arn, "name": name, "createdAt": 0}
        return self._build(arn, "CREATING", request)

    def update_microvm_image(self, imageIdentifier, **request):
        return self._build(imageIdentifier, "UPDATING", request) | {"updatedAt": 0}

    def _build(self, arn, state, request):
        assert request["codeArtifact"]["uri"] in self.objects
        self.images[arn]["state"] = state
        self._unseen_states = list(self.build_states)
        self._version = {key: request[key] for key in ("baseImageArn", "buildRoleArn")} | {
            "codeArtifact": request["codeArtifact"],
            "imageArn": arn,
            "imageVersion": f"{len(self.asked('update_microvm_image')) + 1}.0",
            "createdAt": 0,
        }
        return self.images[arn] | self._version

    def get_microvm_image(self, imageIdentifier):
        if imageIdentifier not in self.images:
            raise Refusal(NOT_FOUND)
        return self.images[imageIdentifier]

    def get_microvm_image_version(self, imageIdentifier, imageVersion):
        assert imageVersion == self._version["imageVersion"]
        image = self.images[imageIdentifier]
        if self._unseen_states:
            self._state = self._unseen_states.pop(0)
        else:  # The image's own state lags by one look.
            image["state"] = image["state"].replace("ING", "ED")
        return self._version | _present(
            state=self._state, status="ACTIVE", stateReason=self.version_reason
        )

    def list_microvm_image_builds(self, imageIdentifier, imageVersion, maxResults):
        build = {
            "imageArn": imageIdentifier,
            "imageVersion": imageVersion,
            "buildId": "build",
            "buildState": self._state,
            "architecture": "ARM_64",
            "chipset": "GRAVITON",
            "chipsetGeneration": "4",
            "createdAt": 0,
        }
        return {"items": [build | _present(stateReason=each) for each in self.build_reasons]}


def _present(**members):
    return {name: value for name, value in members.items() if value is not None}
