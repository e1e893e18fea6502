//! `muster acl role`.

use clap::Subcommand;
use miette::Result;
use muster_api::client::{Call, Client};
use muster_api::view::AclRole;
use muster_model::id::RoleId;

use super::{by_name, names};
use crate::listing::Format;
use crate::output::{Pairs, Table, row, say};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create a role
    Create {
        /// The role's name
        #[arg(long)]
        name: String,
        /// What the role is for
        #[arg(long, default_value = "")]
        description: String,
        /// A policy of the role; may be repeated
        #[arg(long, required = true)]
        policy: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Change a role
    Update {
        #[arg(value_name = "ID|NAME")]
        role: String,
        /// Its new name
        #[arg(long)]
        name: Option<String>,
        /// What the role is for
        #[arg(long)]
        description: Option<String>,
        /// A policy to add; may be repeated
        #[arg(long)]
        policy: Vec<String>,
        /// Replace the policies and the description instead
        #[arg(long, requires = "policy")]
        no_merge: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List the roles
    List(Format),
    /// Show a role
    Info {
        #[arg(value_name = "ID|NAME")]
        role: String,
        /// It is a name, even if it looks like an id
        #[arg(long)]
        by_name: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a role
    Delete {
        #[arg(value_name = "ID|NAME")]
        role: String,
    },
}

impl Command {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create {
                name,
                description,
                policy,
                format,
            } => {
                let role = AclRole {
                    name,
                    description,
                    policies: by_name(policy).collect(),
                    ..AclRole::default()
                };
                format.show(client.create_acl_role(&role), print).await
            }
            Self::Update {
                role,
                name,
                description,
                policy,
                no_merge,
                format,
            } => {
                let mut role = find(client, &role, false).await?;
                if no_merge {
                    role.description.clear();
                    role.policies.clear();
                }
                role.name = name.unwrap_or(role.name);
                role.description = description.unwrap_or(role.description);
                role.policies.extend(by_name(policy));
                format
                    .show(client.update_acl_role(&role.id, &role), print)
                    .await
            }
            Self::List(format) => format.show(client.acl_roles(), print_all).await,
            Self::Info {
                role,
                by_name,
                format,
            } => format.show(find(client, &role, by_name), print).await,
            Self::Delete { role } => {
                let id = find(client, &role, false).await?.id;
                client.delete_acl_role(&id).await?;
                say!("ACL role {id} successfully deleted");
                Ok(())
            }
        }
    }
}

fn find(client: &Client, role: &str, is_name: bool) -> Call<AclRole> {
    if is_name || role.parse::<RoleId>().is_err() {
        client.acl_role_named(role)
    } else {
        client.acl_role(role)
    }
}

fn print_all(roles: Vec<AclRole>) {
    let rows = roles.iter();
    let rows = rows.map(|it| row![it.id, it.name, it.description, names(&it.policies)]);
    Table::new("ID|Name|Description|Policies", rows).print_or("No ACL roles found");
}

fn print(role: AclRole) {
    Pairs::default()
        .with("ID", role.id)
        .with("Name", role.name)
        .with("Description", role.description)
        .with("Policies", names(&role.policies))
        .with("Create Index", role.create_index)
        .with("Modify Index", role.modify_index)
        .print();
}
