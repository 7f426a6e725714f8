"""Create the store."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "answers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("client_id", sa.Text()),
        sa.Column("deployment", sa.Integer(), nullable=False),
        sa.Column("key_name", sa.Text()),
        sa.Column("arm", sa.Text()),
        sa.Column("offers", sa.JSON(), nullable=False),
        sa.Column("features", sa.JSON()),
    )
    op.create_index("ix_answers_at", "answers", ["at"])
    op.create_table(
        "campaigns",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("committed_at", sa.Double(), nullable=False),
        sa.Column("committed_by", sa.Text(), nullable=False),
        sa.Column("plan", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "contacts",
        sa.Column("campaign", sa.Text(), nullable=False),
        sa.Column("client_id", sa.Text(), nullable=False),
        sa.Column("product", sa.Text(), nullable=False),
        sa.Column("channel", sa.Text()),
        sa.Column("arm", sa.Text(), nullable=False),
        sa.Column("probability", sa.Double()),
        sa.Column("expected_profit", sa.Double()),
        sa.Column("at", sa.Double(), nullable=False),
    )
    op.create_index("ix_contacts_campaign", "contacts", ["campaign"])
    op.create_index("ix_contacts_client_id", "contacts", ["client_id"])
    op.create_table(
        "deployments",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("month", sa.Text()),
        sa.Column("revision", sa.Integer()),
        sa.Column("lookup", sa.Text()),
        sa.Column("versions", sa.JSON(), nullable=False),
        sa.Column("segmentations", sa.JSON(), nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "documents",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "identity", sa.Column("name", sa.Text(), nullable=False), sa.PrimaryKeyConstraint("name")
    )
    op.create_table(
        "jobs",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double()),
        sa.Column("succeeded_at", sa.Double()),
        sa.Column("failed_at", sa.Double()),
        sa.Column("error", sa.Text()),
        sa.Column("state", sa.JSON()),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "notes",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "responses",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("client_id", sa.Text(), nullable=False),
        sa.Column("product", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("answer_id", sa.Text()),
        sa.Column("rank", sa.Integer()),
        sa.Column("key_name", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_responses_at", "responses", ["at"])
    op.create_index("ix_responses_client_id", "responses", ["client_id"])
    op.create_table(
        "results",
        sa.Column("product", sa.Text(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("basis", sa.Text(), nullable=False),
        sa.Column("result", sa.JSON(), nullable=False),
        sa.Column("computed_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("product", "month", "version"),
    )
    op.create_table(
        "revisions",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.Column("rows", sa.Integer(), nullable=False),
        sa.Column("id_column", sa.Text(), nullable=False),
        sa.Column("published_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("kind", "month", "number"),
    )
    op.create_table(
        "suppressions",
        sa.Column("client_id", sa.Text(), nullable=False),
        sa.Column("list", sa.Text(), nullable=False),
        sa.Column("product", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("client_id", "list", "product"),
    )
    op.execute(f"INSERT INTO identity VALUES ('files-{secrets.token_hex(4)}')")
