"""The Alembic environment, which uses the connection that `Database.open` provides."""

from alembic import context

from prostate_cad.service.db.tables import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
)
context.run_migrations()
