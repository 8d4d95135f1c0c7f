"""The baseline of serving.py, a plain FastAPI wrapper: python serving_baseline.py MODEL PORT"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Request
from starlette.datastructures import FormData

import cm2ray


async def read_form(request: Request) -> FormData:
    return await request.form()


def create_app(model: str) -> FastAPI:
    recognizer = cm2ray.Recognizer.load(model)
    app = FastAPI()

    @app.get("/health")
    def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/predict")
    def predict(form: Annotated[FormData, Depends(read_form)]) -> dict[str, object]:
        with tempfile.TemporaryDirectory() as directory:
            paths = {}
            for sensor, upload in form.items():
                paths[sensor] = Path(directory, sensor + Path(upload.filename).suffix)
                with paths[sensor].open("wb") as file:
                    shutil.copyfileobj(upload.file, file)
            prediction = recognizer.predict(**paths)
        return {"label": prediction.label, "probabilities": prediction.probabilities}

    return app


if __name__ == "__main__":
    print(f"The baseline imports {Path(cm2ray.__file__).parent}", flush=True)
    uvicorn.run(create_app(sys.argv[1]), port=int(sys.argv[2]), log_level="warning")
