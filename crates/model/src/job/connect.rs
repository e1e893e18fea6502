//! Consul Connect's blocks. Job files that have them can be read, but not submitted.

use std::collections::BTreeMap;

use super::schema::blocks;
use super::{Config, Identity, Logs, TaskResources, TextMap, VolumeMount};
use crate::time::Span;

blocks! {
    pub struct Connect {
        native: bool = "Native",
        gateway: Option<Box<Gateway>> = "Gateway",
        sidecar_service: Option<Box<SidecarService>> = "SidecarService",
        sidecar_task: Option<Box<SidecarTask>> = "SidecarTask",
    }

    pub struct SidecarService {
        tags: Vec<String> = "Tags",
        port: String = "Port",
        proxy: Option<Proxy> = "Proxy",
        disable_default_tcp_check: bool = "DisableDefaultTCPCheck",
        meta: TextMap = "Meta",
    }

    pub struct SidecarTask {
        name: String = "Name",
        driver: String = "Driver",
        user: String = "User",
        config: Config = "Config",
        env: TextMap = "Env",
        resources: Option<TaskResources> = "Resources",
        meta: TextMap = "Meta",
        kill_timeout: Option<Span> = "KillTimeout",
        logs: Option<Logs> = "LogConfig",
        shutdown_delay: Option<Span> = "ShutdownDelay",
        kill_signal: String = "KillSignal",
        volume_mounts: Vec<VolumeMount> = "VolumeMounts" as "volume_mount",
        identities: Vec<Identity> = "Identities" as "identity",
    }

    pub struct Proxy {
        local_service_address: String = "LocalServiceAddress",
        local_service_port: i64 = "LocalServicePort",
        expose: Option<Expose> = "Expose",
        legacy_expose: Option<Expose> = "ExposeConfig" [JsonOnly],
        upstreams: Vec<Upstream> = "Upstreams",
        transparent_proxy: Option<TransparentProxy> = "TransparentProxy",
        config: Config = "Config",
    }

    pub struct Expose {
        paths: Vec<ExposePath> = "Paths" as "path",
        legacy_paths: Vec<ExposePath> = "Path" [JsonOnly],
    }

    pub struct ExposePath {
        path: String = "Path",
        protocol: String = "Protocol",
        local_path_port: i64 = "LocalPathPort",
        listener_port: String = "ListenerPort",
    }

    pub struct Upstream {
        destination_name: String = "DestinationName",
        destination_namespace: String = "DestinationNamespace",
        destination_peer: String = "DestinationPeer",
        destination_partition: String = "DestinationPartition",
        destination_type: String = "DestinationType",
        local_bind_port: i64 = "LocalBindPort",
        datacenter: String = "Datacenter",
        local_bind_address: String = "LocalBindAddress",
        local_bind_socket_path: String = "LocalBindSocketPath",
        local_bind_socket_mode: String = "LocalBindSocketMode",
        mesh_gateway: Option<MeshGateway> = "MeshGateway",
        config: Config = "Config",
    }

    pub struct MeshGateway {
        mode: String = "Mode",
    }

    pub struct TransparentProxy {
        uid: String = "UID",
        outbound_port: u16 = "OutboundPort",
        exclude_inbound_ports: Vec<String> = "ExcludeInboundPorts",
        exclude_outbound_ports: Vec<u16> = "ExcludeOutboundPorts",
        exclude_outbound_cidrs: Vec<String> = "ExcludeOutboundCIDRs",
        exclude_uids: Vec<String> = "ExcludeUIDs",
        no_dns: bool = "NoDNS",
    }

    pub struct Gateway {
        proxy: Option<GatewayProxy> = "Proxy",
        ingress: Option<Ingress> = "Ingress",
        terminating: Option<Terminating> = "Terminating",
        mesh: Option<Mesh> = "Mesh",
    }

    pub struct GatewayProxy {
        connect_timeout: Option<Span> = "ConnectTimeout",
        envoy_gateway_bind_tagged_addresses: bool = "EnvoyGatewayBindTaggedAddresses",
        envoy_gateway_bind_addresses: BTreeMap<String, BindAddress> = "EnvoyGatewayBindAddresses",
        envoy_gateway_no_default_bind: bool = "EnvoyGatewayNoDefaultBind",
        envoy_dns_discovery_type: String = "EnvoyDNSDiscoveryType",
        config: Config = "Config",
    }

    pub struct BindAddress {
        name: String = "Name" [Label],
        address: String = "Address",
        port: i64 = "Port",
    }

    pub struct Ingress {
        tls: Option<GatewayTls> = "TLS",
        listeners: Vec<Listener> = "Listeners" as "listener",
    }

    pub struct GatewayTls {
        enabled: bool = "Enabled",
        tls_min_version: String = "TLSMinVersion",
        tls_max_version: String = "TLSMaxVersion",
        cipher_suites: Vec<String> = "CipherSuites",
        sds: Option<Sds> = "SDS",
    }

    pub struct Sds {
        cluster_name: String = "ClusterName",
        cert_resource: String = "CertResource",
    }

    pub struct Listener {
        port: i64 = "Port",
        protocol: String = "Protocol",
        services: Vec<IngressService> = "Services" as "service",
    }

    pub struct IngressService {
        name: String = "Name",
        hosts: Vec<String> = "Hosts",
        tls: Option<GatewayTls> = "TLS",
        request_headers: Option<HeaderChanges> = "RequestHeaders",
        response_headers: Option<HeaderChanges> = "ResponseHeaders",
        max_connections: Option<u32> = "MaxConnections",
        max_pending_requests: Option<u32> = "MaxPendingRequests",
        max_concurrent_requests: Option<u32> = "MaxConcurrentRequests",
    }

    pub struct HeaderChanges {
        add: TextMap = "Add",
        set: TextMap = "Set",
        remove: Vec<String> = "Remove",
    }

    pub struct Terminating {
        services: Vec<LinkedService> = "Services" as "service",
    }

    pub struct LinkedService {
        name: String = "Name",
        ca_file: String = "CAFile",
        cert_file: String = "CertFile",
        key_file: String = "KeyFile",
        sni: String = "SNI",
    }

    pub struct Mesh {}
}
